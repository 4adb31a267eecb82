-- A run that is under way and not cancelled. ARGV[6] and [7] name two more fields to read.

local state, book, token, old_row, first, second, packed =
  unpack(try('HMGET', KEY, 'state', 'book', TOKEN, ROW, ARGV[6], ARGV[7], 'z:0'))
if state ~= 'running' or packed or not book then return nil end
local open, version, care, grown, saved_grown = book:match('^(%d+) (%d+) (%d) 0 (-?%d+) (-?%d+)$')
if not open then return nil end
grown = grown + cost(#row) - (old_row and cost(#old_row) or 0) - (token and cost(#token) or 0)
