"""Messages, which are stored as a code with values, and the wording of every code. Start in message.py."""
