"""What a library is made of, for people and for programs."""
