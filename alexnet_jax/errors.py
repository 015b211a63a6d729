"""The exceptions that are the user's to fix."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """One line that names the cause and the fix. The command line prints it without a traceback."""


class Diverged(UserError):
    """The loss or the weights have left all bounds. For a study, that is a result."""


@contextmanager
def users_code(path: object, advice: str) -> Iterator[None]:
    """Whatever goes wrong in the user's Python file becomes one line that says where."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"{path}{line}: {type(error).__name__}: {error}. {advice}") from error
