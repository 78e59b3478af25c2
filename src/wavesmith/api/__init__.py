"""The public functions. They join the compiler, the judge and the devices."""
