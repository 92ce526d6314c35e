"""Getting a call's chunks to the server and its replies back, through any fault."""
