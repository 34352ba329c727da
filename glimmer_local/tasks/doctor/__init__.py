"""`glimmer doctor`: checks of this machine, for a user to run and paste."""
