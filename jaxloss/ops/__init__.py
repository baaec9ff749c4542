"""How an operation reaches a device. No loss is defined here."""
