"""What `Model.bench` measures."""
