"""The process that joins a scheduler to an executor and talks to the frontend."""
