"""Shows a guest's web server in the browser, with none of the Jupyter server's powers."""
