-- Shared by the quick scripts, which serve a step's first attempt in a healthy run at two thirds of
-- the general scripts' cost. Whatever is out of the ordinary, they answer with nil before they have
-- changed anything, and the general script is asked instead.

if not format then return nil end
local id, name, holder, row = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local KEY, SAVED, TOKEN, ROW = P .. 'run:' .. id, P .. 'saved:' .. id, 't:' .. name, 'a:' .. name .. ':0'
local boot, NOW, BOOK = holder:match('^[^.]*'), ('%d'):format(now), '%d %d %s 0 %d %d'

local function count(part, field, bytes)
  if bytes == 0 then return end
  call('HINCRBY', P .. 'usage', part, bytes)
  if field then call('HINCRBY', KEY, field, bytes) end
end
