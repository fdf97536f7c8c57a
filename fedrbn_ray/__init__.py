"""Federated adversarial robustness experiments on Ray.

The public interface is the commands, their flags and the files that they write. Every module
whose name starts with an underscore is private and may change in any release.
"""
