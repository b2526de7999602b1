"""What is built on the library: reports, the audit, explanations, labelling and serving."""
