"""Orders tasks and copies, and simulates their time and memory."""
