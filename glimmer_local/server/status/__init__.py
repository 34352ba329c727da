"""What the server says of itself: its figures, and the page that shows them."""
