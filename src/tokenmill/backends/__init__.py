"""The op protocol, and the back ends that implement it."""
