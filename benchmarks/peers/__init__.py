"""Other libraries' models, as the suites run them."""
