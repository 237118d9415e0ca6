"""`psnr=` in a pipeline: choosing a call's steps from audits, and making those audits."""
