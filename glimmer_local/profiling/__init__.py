"""Memory profiles: recording one, reading one, and the view that the terminal and the pages share."""
