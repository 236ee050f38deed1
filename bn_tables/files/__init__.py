"""Tables on disk: addresses, folders of parts, workbooks, arrays, and the files that commands write."""
