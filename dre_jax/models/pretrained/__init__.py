"""Published networks in our own layers, cut into a shared trunk and the members' top."""
