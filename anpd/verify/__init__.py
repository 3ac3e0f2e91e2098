"""The step that all drafters share: what of a draft is accepted, and how large a draft should be."""
