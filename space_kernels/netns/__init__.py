"""A network namespace for each kernel, with its tap and its firewall."""
