"""The warpgroups of DSV4's Gluon kernel, and the pipeline between them."""
