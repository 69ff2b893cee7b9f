"""Reading files and Python objects as tables whose columns have roles."""
