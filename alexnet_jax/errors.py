"""The one exception that is the user's to fix."""


class UserError(Exception):
    """One line that names the cause and the fix. The command line prints it without a traceback."""
