"""The circuit finder: which attention connections carry a change to the answer?"""
