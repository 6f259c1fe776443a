"""Turns a dataset's URI into token ids. Start reading at `samples`.

`resolve` lists the files, `readers` reads their rows, `sampling` chooses among the rows,
`row_formats` says whether a row holds ids, text or a chat, and `tokens` encodes it.
"""
