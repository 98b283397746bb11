"""One VM: how it is made, talked to, saved and taken over."""
