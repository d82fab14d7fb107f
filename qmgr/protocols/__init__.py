"""The interfaces that clients use. Each only translates its protocol to requests."""
