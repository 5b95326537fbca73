"""What crosses a socket: the codec, the messages and the spaces that they are checked against."""
