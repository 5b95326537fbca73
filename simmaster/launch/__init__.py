"""Child processes that never outlive their parent. Nothing here knows what they do."""
