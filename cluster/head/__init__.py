"""What the head offers to front ends, and the connection that carries it.

front end:  HeadClient ──calls──▶ FrontEndConnection ──▶ RouterDriver, MemoryRecords  :head
                       ◀─replies, updates and news──
"""
