"""What the user asks for: devices, rules, options and the files that hold them."""
