"""report.json and report.html: `contents` is what both hold, and `page` draws it."""
