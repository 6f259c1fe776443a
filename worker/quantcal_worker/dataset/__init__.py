"""Turns a dataset's URI into samples. Start reading at `samples`.

`resolve` lists the files, `readers` reads their rows, `sampling` chooses among the rows,
`row_formats` says whether a row holds ids, text or a chat, and `tokens` encodes it.
`image_tokens` does that for a row with images, and the result is a `sample`.
"""
