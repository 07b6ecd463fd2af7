"""Replicas of the server behind one address, on Ray Serve. Nothing else imports Ray.

    client -> Ray's proxy -> ingress -> router -> replica

Placing, restarting and scaling the replicas is Ray's work. Only the choice among them is ours.
"""
