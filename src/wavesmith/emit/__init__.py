"""Print the compiler's code in the forms that other projects take. No module here has a formula of its own."""
