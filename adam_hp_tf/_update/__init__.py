"""One update as a pure function, and the state that it works on."""
