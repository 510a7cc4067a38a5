"""Tables, pictures, traces, and comparisons with eager."""
