"""boto3 sessions, clients and credentials that are cheap to multiply and safe to fork."""
