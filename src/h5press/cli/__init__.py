"""The `h5press` command. It loads the flows only for the commands that run them."""
