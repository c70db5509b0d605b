"""This package holds Meta-World's 50 tasks on the Sawyer arm, under the protocols of Hu and of Burns."""
