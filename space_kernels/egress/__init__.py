"""Each kernel's network, its policy and its credentials. docs/network.md is the manual."""
