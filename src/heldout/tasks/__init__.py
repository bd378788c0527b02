"""The examples of each test, and the checking of answers."""
