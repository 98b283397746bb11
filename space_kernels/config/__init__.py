"""config.toml, and the kernelspecs that its profiles become."""
