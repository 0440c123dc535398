"""What a processor can do, and the toolchains that build for it."""
