"""PDFs, drawn by PDFium in a child process."""
