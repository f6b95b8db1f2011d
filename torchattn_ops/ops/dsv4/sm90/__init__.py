"""The Gluon kernel of DSV4: a file for each of its warpgroups, and for what they share."""
