"""Run code on a real device. Each module needs its own optional extra, and imports it only when it runs."""
