"""What is shown of a profile. The terminal, the saved page and the live page all begin from `report`."""
