"""The file that a conversation is saved in: versioned JSON that carries its images and PDFs and names its videos."""
