"""The `banditflow` command."""

import sys
from pathlib import Path

from banditflow.errors import BanditflowError, explain_missing_dependency
from banditflow.formatting import for_terminal, log_to_terminal

# A cloud's error is recognised by its module's name, since importing the libraries is slow.
_CLOUDS = {"botocore": "AWS", "azure": "Azure", "gcsfs": "Google Cloud", "google": "Google Cloud"}


def main() -> None:
    """Run the command, and turn an expected error into one line and a non-zero exit."""
    sys.path.append(str(Path.cwd()))  # for a user's learner; last, so that it hides no installed package
    log_to_terminal()
    try:
        with explain_missing_dependency():
            from banditflow.cli.commands import app

            app(prog_name="banditflow")
    except (BanditflowError, OSError) as error:
        sys.exit(for_terminal(f"Error: {error}"))
    except Exception as error:
        if not (cloud := _CLOUDS.get(type(error).__module__.partition(".")[0])):
            raise
        sys.exit(for_terminal(f"Error: {cloud}: {error}. `banditflow doctor` checks the whole set-up."))
