"""The local tier: each due step goes to the nodes' own storage, and some are copied to the run's folder.

`writer.py` takes the place of a `RunWriter`, and saves each rank's files to its `folder.py`. `uploader.py` decides
which steps to copy, and when; `upload.py` copies one. `recovery.py` finds a newer local step at a resume.

No node has a whole step, since the ranks divide the writing of what they have in common. So a resume first uploads the
newer local steps of which every part has survived, and then goes on as in any run, reading local copies where it can.
"""
