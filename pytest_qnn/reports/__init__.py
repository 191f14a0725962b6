"""What a run leaves behind: result files, goldens, and the pages made from them."""
