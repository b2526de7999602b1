"""The sparse CPU engine. `program` plans a member, `kernels` runs it, `engine` shares the cores."""
